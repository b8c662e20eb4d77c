"""Run each tutorial on one thread, and print the gain that it measures."""

import contextlib
import io
import random
import re
import runpy
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

if __name__ == "__main__":
    torch.set_num_threads(1)
    for page in sorted(Path(__file__).parents[1].glob("docs/tutorials/*.md")):
        random.seed(0)
        torch.manual_seed(0)
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
        with TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
            (script := Path(folder, f"{page.stem}.py")).write_text("\n".join(blocks), "utf-8")
            runpy.run_path(str(script))
        print(page.stem, *re.findall(".*as fast.*", output.getvalue()), sep="\n  ")
