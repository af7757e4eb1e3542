from torchext.cli.wer import _read as _read
from torchext.cli.wer import add_arguments as add_arguments
