"""Models as frozen descriptions, with hand-written gradients."""

from ._architectures import CNN, MLP
from ._image_layers import AveragePool, Conv, MaxPool
from ._layers import Dense, Dropout, Layer, Logistic, ReLU, Tanh
from ._model import Model
from ._network import Network
from ._partition import Estimate
from ._rbm import RBM
from ._sequential import Sequential
from ._shares import Share
from ._units import Binary, Gaussian, Potts, Spin

__all__ = [
    "CNN",
    "MLP",
    "RBM",
    "AveragePool",
    "Binary",
    "Conv",
    "Dense",
    "Dropout",
    "Estimate",
    "Gaussian",
    "Layer",
    "Logistic",
    "MaxPool",
    "Model",
    "Network",
    "Potts",
    "ReLU",
    "Sequential",
    "Share",
    "Spin",
    "Tanh",
]
