"""A tensor compiler and runtime that shows its work.

The main namespace follows the Python Array API standard. `nn` has layers and their functions, and `random` has
random numbers.
"""

from pellucid import custom, distributed, models, nn, onnx, optim, random
from pellucid._core import *
from pellucid._core import __version__
from pellucid._explain import explain, forbid_compilation, profile
from pellucid._export import export
from pellucid._files import save
from pellucid._gradients import autocast, checkpoint, custom_gradient, grad, stop_gradient, value_and_grad
from pellucid._jit import Jitted, eval, jit, numerics
from pellucid._standard import *
from pellucid._standard import __array_api_version__, __array_namespace_info__
from pellucid._tune import pin_plans, save_plans, tune
from pellucid._verify import check_nans, verify
from pellucid.custom import kernel
