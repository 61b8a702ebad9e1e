"""For MkDocs: brings in the files that pages link to outside docs/, and checks the reference."""

import importlib
import re
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
MODULES = ("", ".craftax", ".datasets", ".export", ".memory", ".packing", ".plots", ".rollouts")


def on_files(files: Files, config: Any) -> Files:
    for path in ROOT.glob("examples/*.py"):
        page = f"# `examples/{path.name}`\n\n```python\n{path.read_text('utf-8')}```\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
    for path in ROOT.glob("notebooks/*.ipynb"):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    page = (ROOT / "CONTRIBUTING.md").read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "contributing.md", content=page))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](\1.md)", markdown)
    markdown = markdown.replace("](../notebooks/", "](notebooks/")
    return markdown.replace("](../CONTRIBUTING.md", "](contributing.md")


def on_post_build(config: Any) -> None:
    """Fails the build if a public name, or a method of the buffer, has no entry."""
    names = [
        f"stitcher{module}.{name}"
        for module in MODULES
        for name in importlib.import_module(f"stitcher{module}").__all__
    ]
    buffer = importlib.import_module("stitcher").EpisodeBuffer
    names += [f"stitcher.EpisodeBuffer.{name}" for name in dir(buffer) if name[0] != "_"]
    pages = "".join(page.read_text("utf-8") for page in Path(config.site_dir).glob("api/*.html"))
    if missing := [name for name in names if f'id="{name}"' not in pages]:
        raise PluginError(f"Give these a docstring, and list them in docs/api/: {missing}")
    if joined := re.findall(r'title="(stitcher[\w.]+),"', pages):
        raise PluginError(f"Give each attribute a line of its own in the docstring: {joined}")
