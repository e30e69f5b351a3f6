"""Prints docs/reference/functions.md, from the docstrings. It imports nothing of the package."""

import pathlib
import re

import griffe
import griffe2md

_FIRST = ["attention", "ragged_attention", "paged_attention", "context_parallel_attention"]
_FLAX = ["make_attention_fn", "linen.MultiHeadDotProductAttention", "nnx.MultiHeadAttention"]
_STYLE: griffe2md.ConfigDict = {
    "filters": ["!^_", "^__call__$"],
    "inherited_members": False,
    "line_length": 100,
    "members_order": "source",
    "show_bases": False,
    "show_if_no_docstring": False,
    "summary": False,
}


def main() -> None:
    root = pathlib.Path(__file__).parent.parent
    package = griffe.load(
        "jax_fattn", search_paths=[root], docstring_parser="google", allow_inspection=False
    )
    exported = (str(name) for name in package["__all__"].value.elements)
    others = sorted(
        {name.strip("'") for name in exported} - {*_FIRST, "__version__"}, key=str.lower
    )
    print("# Functions\n")
    print("`scripts/reference.py` makes this from the docstrings. [The API](api.md) has the rules.")
    for name in [*_FIRST, *others, *(f"flax.{name}" for name in _FLAX)]:
        text = griffe2md.render_object_docs(package[name], _STYLE, format_md=True)
        # Its links lead to anchors that do not exist, and a signature is no example to run.
        text = re.sub(r" \(<code>.*?</code>\) –", ":", text)  # noqa: RUF001
        text = re.sub(r"- <code>.*?</code> –", "-", text)  # noqa: RUF001
        text = re.sub(r"\[([^\]]+)\]\(#[\w.]+\)", r"\1", text)
        text = re.sub(r"^    _\w+=.*,\n", "", text, flags=re.MULTILINE)  # Private fields.
        print("\n" + text.replace("```python", "```py").strip())


if __name__ == "__main__":
    main()
