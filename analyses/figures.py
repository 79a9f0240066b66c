"""Draw `figures/` from the tables in `analyses/results/`. No model is run.

python -m analyses.figures
"""

from pathlib import Path

import matplotlib

from analyses import language_figures, method_figures, study_figures, tutorial
from analyses.drawing import STYLE

FIGURES = Path(__file__).parent.parent / "figures"
DRAWINGS = {
    "1_copying": study_figures.copying,
    "2_periods": study_figures.periods,
    "3_accuracy": study_figures.accuracy,
    "4_mechanisms": method_figures.mechanisms,
    "5_forming": study_figures.forming,
    "6_prediction": study_figures.prediction,
    "7_inference": method_figures.inference,
    "8_error_rates": method_figures.errors,
    "9_guidance": method_figures.guided,
    "10_mending": method_figures.mended,
    "11_languages": language_figures.generalizing,
    "tutorial_shares": tutorial.shares,
    "tutorial_mended": tutorial.mended,
    "tutorial_track": tutorial.tracked,
}

if __name__ == "__main__":
    FIGURES.mkdir(exist_ok=True)
    with matplotlib.rc_context(STYLE):
        for name, draw in DRAWINGS.items():
            drawn = draw()
            drawn.savefig(FIGURES / f"{name}.png", dpi=180)
            drawn.set_layout_engine(None)
            drawn.savefig(FIGURES / f"{name}.pdf", metadata={"CreationDate": None})
            print(f"figures/{name}.png, .pdf")
