"""GGML block formats and the GGUF container. Types are named by plain strings, such as "Q4_K"."""

from .block_format import BlockFormat
from .decoding import decode, decode_obstacle, decode_to_operand, has_finite_scales
from .encoding import ENCODABLE, encode
from .feedback import Feedback
from .formats import FLOAT_TYPES, FORMATS, row_bytes
from .header import Header, TensorInfo, describe_other_file, parse_header
from .reader import merge_headers, part_names, read_bytes
from .recipes import RECIPES, file_type, fitting_type, type_for
from .writer import PendingTensor, write_file

__all__ = [
    "ENCODABLE",
    "FLOAT_TYPES",
    "FORMATS",
    "RECIPES",
    "BlockFormat",
    "Feedback",
    "Header",
    "PendingTensor",
    "TensorInfo",
    "decode",
    "decode_obstacle",
    "decode_to_operand",
    "describe_other_file",
    "encode",
    "file_type",
    "fitting_type",
    "has_finite_scales",
    "merge_headers",
    "parse_header",
    "part_names",
    "read_bytes",
    "row_bytes",
    "type_for",
    "write_file",
]
