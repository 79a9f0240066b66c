from dataclasses import replace

import pytest

import circuitmatch as cm
from tests.models.tiny import tiny


def test_a_huge_vocabulary_is_read_through_the_tokens_in_use(example, small):
    hf = tiny()
    hf.resize_token_embeddings(50_257, mean_resizing=False)
    vocab = cm.Vocab.parse("0..50255 <bos>")
    batch = cm.tasks.get("induction").sample(60).with_vocab(vocab)
    program = example("induction").with_vocab(vocab)
    result = cm.analyze(hf, program, inputs=batch, settings=replace(small, lengths=None))
    assert f"among {len(set(batch.symbols))} of its 50,257 tokens" in result.report.notes[0]


@pytest.mark.download
def test_gpt2_has_the_known_induction_and_previous_token_heads(examples):
    sites = cm.analyze("openai-community/gpt2", examples / "induction.crasp").steps.sites
    assert len({"L5H1", "L5H5", "L6H9", "L7H2", "L7H10"} & set(sites["NEXT"])) >= 4
    assert "L4H11" in sites["PRED"]
