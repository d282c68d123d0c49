"""The built-in algorithms."""

from .compressed_fedavg import CompressedFedAvg
from .decentralized_sgd import DecentralizedSGD
from .diloco import DiLoCo
from .dp_fedavg import DPFedAvg
from .fedadam import FedAdam
from .fedavg import FedAvg
from .feddyn import FedDyn
from .fedmedian import FedMedian
from .fednova import FedNova
from .fedprox import FedProx
from .fedvarp import FedVARP
from .fedyogi import FedYogi
from .gradient_tracking import GradientTracking
from .jackknife_scaffold import JackknifeScaffold
from .mime import Mime
from .minibatch_sgd import MinibatchSGD
from .proxskip import ProxSkip
from .scaffold import Scaffold

__all__ = [
    "CompressedFedAvg",
    "DPFedAvg",
    "DecentralizedSGD",
    "DiLoCo",
    "FedAdam",
    "FedAvg",
    "FedDyn",
    "FedMedian",
    "FedNova",
    "FedProx",
    "FedVARP",
    "FedYogi",
    "GradientTracking",
    "JackknifeScaffold",
    "Mime",
    "MinibatchSGD",
    "ProxSkip",
    "Scaffold",
]
