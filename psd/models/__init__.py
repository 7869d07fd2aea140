"""Models as frozen descriptions, with hand-written gradients."""

from ._architectures import CNN, MLP, ResNet
from ._gaussian import Gaussian
from ._image_layers import AveragePool, Conv, GlobalAveragePool, GlobalMaxPool, MaxPool
from ._layers import GELU, Dense, Dropout, Layer, Logistic, ReLU, SiLU, Tanh
from ._model import Model
from ._network import Network
from ._normalization import BatchNorm, LayerNorm
from ._partition import Estimate
from ._potts import Potts
from ._rbm import RBM
from ._sequential import Residual, Sequential
from ._shares import Share
from ._units import Binary, Spin

__all__ = [
    "CNN",
    "GELU",
    "MLP",
    "RBM",
    "AveragePool",
    "BatchNorm",
    "Binary",
    "Conv",
    "Dense",
    "Dropout",
    "Estimate",
    "Gaussian",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "Layer",
    "LayerNorm",
    "Logistic",
    "MaxPool",
    "Model",
    "Network",
    "Potts",
    "ReLU",
    "ResNet",
    "Residual",
    "Sequential",
    "Share",
    "SiLU",
    "Spin",
    "Tanh",
]
