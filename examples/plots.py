"""Where the examples put their plots."""

from pathlib import Path


def save(figure, name):
    path = Path(__file__).parent / "output" / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Saved {path}")
