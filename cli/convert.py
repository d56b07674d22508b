"""Convert weights between safetensors, .npz and gocunets JSON.

IN is recognised by its content, and OUT by its suffix. What OUT cannot hold is refused, unless an option converts or
drops it.
"""

from __future__ import annotations

import argparse
from contextlib import ExitStack

from ..formats.weights import layouts
from ..formats.weights.contents import GOCUNETS
from ..kernels.dtypes import FLOATS, INTEGERS, dtype_named
from ..matrix.io.names import listed
from .models import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN", help="a checkpoint, a safetensors file or index, .npz or gocunets JSON")
    parser.add_argument("output", metavar="OUT", help="ends in .safetensors, .npz or .json")
    parser.add_argument("--format", choices=["safetensors", "npz", "gocunets"], help="for OUT, whatever its suffix")
    parser.add_argument(
        "--dtype",
        action="append",
        default=[],
        choices=[*FLOATS.names, *INTEGERS.names],
        help="convert the floats to a float dtype, or the integers to an integer one; may be given for each",
    )
    parser.add_argument("--layout", choices=layouts.NAMES, help="move the channel axis")
    parser.add_argument("--vector", type=int, choices=[4, 32], help="channels in a vector of NCHWvectC (default: 4)")
    parser.add_argument(
        "--drop",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out 'optimizer', 'metadata', or the weights and metadata keys like this pattern; may be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..formats.weights import changes, files

    if (format := arguments.format or files.format_by_suffix(arguments.output)) is None:
        raise ValueError(f"OUT: got {arguments.output!r}, expected the suffix .safetensors, .npz or .json, or --format")
    if arguments.vector and arguments.layout != layouts.VECTORED:
        raise ValueError(f"--vector: it has no effect without --layout {layouts.VECTORED}")
    files.check_is_no_index(arguments.output)
    with ExitStack() as reading:
        contents = reading.enter_context(files.opened(arguments.input))
        for pattern in arguments.drop:
            contents = changes.dropped(contents, pattern)
        # This comes first, so that 8-bit vectors can be taken apart and widened in one go.
        if arguments.layout and arguments.layout != layouts.VECTORED:
            contents = changes.with_layout(contents, arguments.layout, 0)
        for name in arguments.dtype:
            contents = changes.with_dtype(contents, dtype_named(name))
        if arguments.layout == layouts.VECTORED:
            contents = changes.with_layout(contents, arguments.layout, arguments.vector or 4)
        contents.verify()
        try:
            files.write(arguments.output, contents, format, reading.close)
        except ValueError as error:
            raise ValueError(f"{error} (see --drop, --dtype and --layout)") from None
    is_marked_anew = arguments.layout or (format == GOCUNETS and GOCUNETS not in contents.sections)
    if is_marked_anew and (names := changes.flattened_weights(contents)):
        report(
            f"warning: the inputs of {listed(names)} stay in the order in which the original network flattened its "
            f"images, whatever layout OUT states; a network of the other layout would give wrong outputs"
        )
    return 0
