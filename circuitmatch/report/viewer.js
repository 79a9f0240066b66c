// Names and tokens are the user's, so they reach the page only as text nodes.
(() => {
  const part = (name) => document.getElementById(`viewer-${name}`);
  const { examples, steps } = JSON.parse(part("data").textContent);
  const [input, position, step] = ["input", "position", "step"].map(part);
  const attending = steps.filter((x) => x.heads.length);
  const NAMED_KEYS = 3;

  function element(tag, ...children) {
    const made = document.createElement(tag);
    made.append(...children);
    return made;
  }

  const row = (...cells) => element("tr", ...cells.map((x) => element("td", x)));
  const percent = (x) => `${(100 * x).toFixed(Math.abs(x) < 0.1 ? 1 : 0)}%`;
  const example = () => examples[input.selectedIndex];
  const isWrong = (place) => example().program[place] !== example().model[place];

  function showInput() {
    const { tokens, program } = example();
    const chips = tokens.map((token, place) => {
      const chip = element("span", token);
      chip.classList.toggle("wrong", isWrong(place));
      chip.onclick = () => {
        position.value = place;
        position.focus();
        showPosition();
      };
      return chip;
    });
    part("tokens").replaceChildren(...chips);
    const firstWrong = tokens.findIndex((_, place) => isWrong(place));
    const scored = program.flatMap((answer, place) => (answer ? [place] : []));
    position.max = tokens.length - 1;
    position.value = firstWrong >= 0 ? firstWrong : scored[Math.floor(scored.length / 2)];
    showPosition();
  }

  function showPosition() {
    const { tokens, positions, program, model, values, held } = example();
    const place = position.valueAsNumber;
    const where = `Position ${positions[place]}, token ${tokens[place]}`;
    position.setAttribute("aria-valuetext", where);
    [...part("tokens").children].forEach((chip, k) => chip.classList.toggle("here", k === place));
    part("answer").textContent = program[place]
      ? `${where}: the program says ${program[place]}, and the model says ${model[place]}.`
      : `${where}: no answer is scored here.`;
    part("steps").replaceChildren(
      ...steps.map(({ name, probe }) => {
        const read = Object.hasOwn(held, name) ? held[name][place] || "not needed here" : "–";
        return row(name, values[name][place] || "not needed here", read, probe);
      }),
    );
    showAttention(place);
  }

  function showAttention(place) {
    if (!attending.length) {
      step.parentElement.hidden = true;
      return;
    }
    const { name, heads, otherHeads } = attending[step.selectedIndex];
    const rest = otherHeads ? ` (the main ${heads.length} of ${heads.length + otherHeads})` : "";
    part("heading").textContent = `Where the heads of ${name} attend from here${rest}`;
    part("attention").replaceChildren(
      ...heads.map(({ site, share }) =>
        row(`${site}, share ${percent(share)}`, attention(example().attention[site][place], place)),
      ),
    );
  }

  function attention(thousandths, place) {
    if (!thousandths) {
      return "In an input this long, attention is kept only for the last positions.";
    }
    const { tokens, positions } = example();
    const weights = thousandths.split(" ").map((x) => x / 1000);
    const most = Math.max(...weights, 0.001);
    const strip = element("div");
    strip.className = "strip";
    weights.forEach((weight, key) => {
      const chip = element("span", tokens[key]);
      chip.style.background = `rgba(0, 114, 178, ${(0.65 * weight) / most})`;
      chip.title = `position ${positions[key]}: ${percent(weight)}`;
      chip.classList.toggle("here", key === place);
      strip.append(chip);
    });
    const strongest = [...weights.keys()].sort((a, b) => weights[b] - weights[a]);
    const named = strongest.slice(0, NAMED_KEYS).filter((key) => weights[key] >= most / 20);
    const words = named.map((k) => `${percent(weights[k])} on ${tokens[k]} at ${positions[k]}`);
    const note = element("div", `Most: ${words.join(", ")}.`);
    note.className = "key";
    return element("div", strip, note);
  }

  examples.forEach((x) => input.add(new Option(`${x.title} (${x.tokens.length} tokens)`)));
  attending.forEach((x) => step.add(new Option(x.name)));
  input.onchange = showInput;
  position.oninput = showPosition;
  step.onchange = showPosition;
  showInput();
})();
