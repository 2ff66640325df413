import subprocess
import sys

FLAGS = """
import torch
from hf_cbamr.models.forward import without_tf32

flags = torch.backends.cudnn.conv, torch.backends.cuda.matmul
for parent in ("none", "tf32"):
    torch.backends.fp32_precision = parent
    with without_tf32(torch.device("cuda")):
        print(*(one.fp32_precision for one in flags))
torch.backends.fp32_precision = "none"
print(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision())
"""


def test_tf32_is_switched_off_and_the_flags_inherit_again_afterwards():
    result = subprocess.run([sys.executable, "-c", FLAGS], capture_output=True, text=True)
    assert result.stdout == "ieee ieee\nieee ieee\nTrue False highest\n", result.stderr
