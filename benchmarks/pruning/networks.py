"""The five dense models as torch modules with their trained weights, since Torch-Pruning cannot read ONNX."""

from itertools import pairwise

import onnx
import torch
from torch import Tensor, nn


class Head(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden).softmax(-1)


def mlp() -> nn.Module:
    layers = [part for sizes in pairwise((1000, 512, 256, 128)) for part in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, Head(128, 3))


class Tcn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.c = nn.ModuleList(nn.Conv1d(128 if depth else 20, 128, 3, dilation=2**depth) for depth in range(5))
        self.fc = Head(128, 3)

    def forward(self, window: Tensor) -> Tensor:
        hidden = window.transpose(1, 2)
        for convolution in self.c:
            hidden = convolution(hidden).relu()
        return self.fc(hidden[:, :, -1])


class Lstm(nn.Module):
    """Two one-layer modules, because Torch-Pruning refuses a stacked one."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.LSTM(20, 100, batch_first=True), nn.LSTM(100, 100, batch_first=True)
        self.fc = Head(100, 3)

    def forward(self, window: Tensor) -> Tensor:
        return self.fc(self.second(self.first(window)[0])[0][:, -1])


class DeepLob(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int, kernel: tuple[int, int], activation=nn.LeakyReLU, **sliding) -> list:
            return [nn.Conv2d(inputs, outputs, kernel, **sliding), activation(), nn.BatchNorm2d(outputs)]

        def stage(inputs: int, across: int, activation: type[nn.Module]) -> nn.Module:
            first = unit(inputs, 32, (1, across), activation, stride=(1, 2 if across == 2 else 1))
            return nn.Sequential(*first, *unit(32, 32, (4, 1), activation), *unit(32, 32, (4, 1), activation))

        self.conv1, self.conv2 = stage(1, 2, nn.LeakyReLU), stage(32, 2, nn.Tanh)
        self.conv3 = stage(32, 5, nn.LeakyReLU)
        self.inp1 = nn.Sequential(*unit(32, 64, (1, 1)), *unit(64, 64, (3, 1), padding=(1, 0)))
        self.inp2 = nn.Sequential(*unit(32, 64, (1, 1)), *unit(64, 64, (5, 1), padding=(2, 0)))
        self.inp3 = nn.Sequential(nn.MaxPool2d((3, 1), 1, (1, 0)), *unit(32, 64, (1, 1)))
        self.lstm, self.fc = nn.LSTM(192, 64, batch_first=True), Head(64, 3)

    def forward(self, window: Tensor) -> Tensor:
        hidden = self.conv3(self.conv2(self.conv1(window[:, None])))
        hidden = torch.cat([self.inp1(hidden), self.inp2(hidden), self.inp3(hidden)], dim=1)
        return self.fc(self.lstm(hidden[..., 0].transpose(1, 2))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.p, self.e = nn.Parameter(torch.zeros(32, 64)), nn.Linear(20, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 256, 0.0, "gelu", batch_first=True, norm_first=True)
        self.t, self.fc = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), Head(64, 3)

    def forward(self, window: Tensor) -> Tensor:
        return self.fc(self.t(self.e(window) + self.p)[:, -1])


def load(name: str, model: bytes) -> nn.Module:
    """Weights come by name. Those that the exporter rewrote lost their names, and come in order."""
    module = {"mlp": mlp, "tcn": Tcn, "lstm": Lstm, "deeplob": DeepLob, "transformer": Transformer}[name]().eval()
    graph = onnx.load_from_string(model).graph
    arrays = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in graph.initializer}
    rewritten = []
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in arrays:
            rewritten.append(arrays[node.input[1]].T)
        elif node.op_type == "LSTM":
            weight, recurrence, biases = (arrays[name][0] for name in node.input[1:4])
            for part in (weight, recurrence, *biases.chunk(2)):
                rewritten.append(part.unflatten(0, (4, -1))[[0, 2, 3, 1]].flatten(0, 1))  # torch's gate order
    state = module.state_dict()
    for key in state:
        if not key.endswith("num_batches_tracked"):
            state[key] = arrays[f"0.{key}"] if f"0.{key}" in arrays else rewritten.pop(0)
    module.load_state_dict(state)
    return module
