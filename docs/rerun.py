"""Run the tutorial and the gallery, and rewrite what they show. `make plots` runs this.

A `text` block right after a Python block is what that block prints. An image after either is what it draws.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).parent
BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?"
    r"(?:\n!\[[^\]]*\]\((?P<image>[^)]+)\))?",
    re.DOTALL | re.MULTILINE,
)
STYLE = {
    "figure.figsize": (8, 3),
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def run(text):
    """Run a page's Python blocks in order, in one namespace. Yields each with what it printed."""
    blocks, namespace, above = list(BLOCK.finditer(text)), {"__name__": "model"}, ""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(DOCS.parent), plt.rc_context(STYLE):
        script = Path(folder) / "model.py"  # sumout quotes source lines, so they must be in a file.
        script.write_text("".join(block["code"] for block in blocks))
        for block in blocks:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(above + block["code"], script, "exec"), namespace)
            yield block, printed.getvalue()
            above += "\n" * block["code"].count("\n")
            plt.close("all")


def save_plot(path):
    """With a palette, which makes the file a third of the size."""
    plt.savefig(drawn := io.BytesIO(), dpi=100)
    image = Image.open(drawn).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)


def refresh(page):
    text, parts, end = page.read_text(), [], 0
    for block, printed in run(text):
        if block["image"]:
            save_plot(page.parent / block["image"])
        if block["output"] is not None:
            parts += [text[end : block.start("output")], re.sub(r" +\n", "\n", printed)]
            end = block.end("output")
    page.write_text("".join([*parts, text[end:]]))


if __name__ == "__main__":
    for page in sys.argv[1:]:
        refresh(Path(page).resolve())
