"""Small torch networks written as users write them. Each takes (batch, T, F) unless it has a `layout`."""

import torch
from torch import nn
from torch.nn import functional as fn

T, F = 12, 8


class Lambda(nn.Module):
    """`function(x, *parts)`, so that an architecture fits in one expression."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


class Table(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.value = nn.Parameter(torch.randn(*shape))


def chain(*parts, layout=None):
    model = nn.Sequential(*(part if isinstance(part, nn.Module) else Lambda(part) for part in parts))
    model.layout = layout
    return model


def turn(x):
    return x.transpose(1, 2)


def last(x):
    return x[:, -1]


def head(width):
    return chain(nn.Linear(width, 3), nn.Softmax(-1))


def steps(cell):
    return Lambda(lambda x, cell: cell(x)[0], cell)


def residual(*parts):
    return Lambda(lambda x, inner: x + inner(x), chain(*parts))


def chomped(dilation):
    conv = nn.Conv1d(8, 8, 3, padding=2 * dilation, dilation=dilation)
    return residual(conv, lambda x: x[:, :, : -2 * dilation].contiguous(), nn.ReLU(), nn.Dropout())


def causal(conv):
    return chain(lambda x: fn.pad(x, ((conv.kernel_size[0] - 1) * conv.dilation[0], 0)), conv)


def unit(inputs, outputs, kernel, **options):
    return chain(nn.Conv2d(inputs, outputs, kernel, **options), nn.LeakyReLU(), nn.BatchNorm2d(outputs))


def deeplob():
    branches = (
        chain(unit(6, 4, 1), unit(4, 4, (3, 1), padding="same")),
        chain(nn.MaxPool2d((3, 1), 1, (1, 0)), unit(6, 5, 1)),
    )
    return chain(
        unit(1, 6, (1, 2), stride=(1, 2)),
        unit(6, 6, (3, 1)),
        unit(6, 6, (1, 4)),
        Lambda(lambda x, *parts: torch.cat([part(x) for part in parts], 1), *branches),
        lambda x: x.permute(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1),
        steps(nn.LSTM(9, 7, batch_first=True)),
        last,
        head(7),
        layout="batch,1,time,features",
    )


def transformer(**options):
    block = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, **options)
    placed = Lambda(lambda x, table: x + table.value, Table(T, 16))
    return chain(nn.Linear(F, 16), placed, block, last, head(16))


def masked_attention(x, packed):
    q, k, v = (each.reshape(-1, T, 2, 6).transpose(1, 2) for each in packed(x).chunk(3, -1))
    scores = (q @ k.transpose(-1, -2) / 6**0.5).masked_fill(torch.ones(T, T).triu(1) > 0, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def fused_attention(x, packed):
    q, k, v = packed(x).unflatten(-1, (3, 2, 6)).permute(2, 0, 3, 1, 4)
    return fn.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def book_features(x):
    prices, sizes = x[..., 0::2], x[..., 1::2]
    mid = (prices[..., :1] + prices[..., 1:2]) / 2
    moves = (prices[:, 1:] - mid[:, :-1]) / mid[:, :-1].abs().clamp(min=0.5)
    return torch.cat([moves * sizes[:, 1:].sign(), (sizes[:, 1:].abs() + 1).log()], -1).clamp(-6, 6).float()


def excite(x, gate):
    return x * gate(x.mean(2)).sigmoid()[:, :, None]


def attention_pool(x, score):
    return (score(x).softmax(1) * x).sum(1)


# Those in which every operator becomes a typed layer.
TYPED = {
    "mlp": lambda: chain(
        nn.Flatten(), nn.Linear(T * F, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 12), nn.Tanh(), head(12)
    ),
    "lstm": lambda: chain(steps(nn.LSTM(F, 10, 2, batch_first=True)), last, head(10)),
    "gru": lambda: chain(Lambda(lambda x, cell: cell(x)[1][-1], nn.GRU(F, 10, 2, batch_first=True)), nn.Linear(10, 3)),
    "bidirectional": lambda: chain(
        steps(nn.LSTM(F, 6, 2, batch_first=True, bidirectional=True)), lambda x: x.mean(1), head(12)
    ),
    "both_ends": lambda: chain(
        Lambda(lambda x, cell: torch.cat(tuple(cell(x)[1]), -1), nn.GRU(F, 6, batch_first=True, bidirectional=True)),
        head(12),
    ),
    "tcn": lambda: chain(
        turn, nn.Conv1d(F, 10, 3), nn.ReLU(), nn.Conv1d(10, 10, 3, dilation=2), nn.ReLU(), turn, last, head(10)
    ),
    "chomp": lambda: chain(turn, nn.Conv1d(F, 8, 1), chomped(1), chomped(2), turn, last, head(8)),
    "causal_pad": lambda: chain(
        causal(nn.Conv1d(F, 10, 3)),
        nn.ELU(),
        residual(causal(nn.Conv1d(10, 10, 2, dilation=4)), nn.SiLU()),
        turn,
        last,
        head(10),
        layout="batch,features,time",
    ),
    "deeplob": deeplob,
    "gated": lambda: chain(
        turn,
        causal(nn.Conv1d(F, 20, 2)),
        nn.GLU(1),
        Lambda(lambda x, a, b: a(x).tanh() * b(x).sigmoid(), nn.Conv1d(10, 8, 2), nn.Conv1d(10, 8, 2)),
        nn.AdaptiveMaxPool1d(1),
        nn.Flatten(),
        head(8),
    ),
    "depthwise": lambda: chain(
        turn,
        nn.Conv1d(F, 12, 1),
        nn.Conv1d(12, 12, 3, padding=1, groups=12),
        nn.BatchNorm1d(12),
        nn.Hardswish(),
        Lambda(excite, chain(nn.Linear(12, 4), nn.ReLU(), nn.Linear(4, 12))),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        head(12),
    ),
    "grouped": lambda: chain(
        turn,
        nn.Conv1d(F, 16, 2, groups=8),
        nn.PReLU(16),
        nn.Conv1d(16, 8, 3, groups=2),
        nn.Mish(),
        nn.Flatten(),
        head(72),
    ),
    "pooled": lambda: chain(
        nn.Conv2d(1, 6, 3, padding=1),
        nn.ReLU6(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 8, (2, 2)),
        nn.SELU(),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.Flatten(),
        nn.BatchNorm1d(48),
        nn.Linear(48, 3),
        nn.LogSoftmax(-1),
        layout="batch,1,time,features",
    ),
    "layernorm": lambda: chain(
        nn.LayerNorm(F),
        nn.Linear(F, 12),
        residual(nn.LayerNorm(12), nn.Linear(12, 20), nn.GELU("tanh"), nn.Linear(20, 12)),
        lambda x: x[:, -4:].flatten(1),
        nn.Linear(48, 1),
    ),
    "per_tick": lambda: chain(steps(nn.GRU(F, 10, batch_first=True)), head(10)),
    "scalar": lambda: chain(lambda x: x - x[:, -1:], nn.Linear(F, 6), nn.Softplus(), lambda x: x.sum((1, 2))),
    "per_level": lambda: chain(
        lambda x: x.reshape(-1, 1, F),
        nn.Conv1d(1, 5, 4, stride=4),
        nn.Tanh(),
        lambda x: x.reshape(-1, T, 10),
        steps(nn.LSTM(10, 6, batch_first=True)),
        last,
        head(6),
    ),
    "two_towers": lambda: chain(
        Lambda(
            lambda x, conv, cell: torch.cat(
                [conv(turn(x[..., :4])).relu().flatten(1), cell(x[..., 4:])[:, -1], x[:, -1]], 1
            ),
            nn.Conv1d(4, 5, 4, stride=4),
            steps(nn.LSTM(4, 6, batch_first=True)),
        ),
        head(29),
    ),
    "transformer": lambda: transformer(activation="gelu", norm_first=True),
    "post_norm": transformer,
    "masked_attention": lambda: chain(Lambda(masked_attention, nn.Linear(F, 36)), last, head(12)),
    "fused_attention": lambda: chain(Lambda(fused_attention, nn.Linear(F, 36)), head(12)),
    "book": lambda: chain(book_features, nn.Flatten(), nn.Linear((T - 1) * F, 12), nn.ReLU(), head(12)),
    "group_norm": lambda: chain(
        turn, nn.Conv1d(F, 8, 3), residual(nn.GroupNorm(2, 8), nn.ReLU(), nn.Conv1d(8, 8, 1)), nn.Flatten(), head(80)
    ),
    "mixer": lambda: chain(
        nn.Linear(F, 10),
        residual(turn, nn.Linear(T, 14), nn.ReLU(), nn.Linear(14, T), turn),
        lambda x: x.mean(1),
        head(10),
    ),
    "bilinear": lambda: chain(
        *(nn.Linear(F, 20), turn, nn.Linear(T, 6), nn.ReLU(), turn),
        *(nn.Linear(20, 14), turn, nn.Linear(6, 1), nn.ReLU(), nn.Flatten(), head(14)),
    ),
    "inverted": lambda: chain(
        nn.Linear(F, F),
        turn,
        nn.Linear(T, 16),
        nn.TransformerEncoderLayer(16, 2, 24, batch_first=True),
        lambda x: x.mean(1),
        head(16),
    ),
    "patches": lambda: chain(
        nn.Linear(F, F),
        lambda x: torch.stack([turn(x)[..., start : start + 6] for start in (0, 3, 6)], 2),
        *(nn.Linear(6, 10), nn.GELU(), nn.Flatten(), head(F * 30)),
    ),
    "revin": lambda: chain(
        *(turn, nn.InstanceNorm1d(F, affine=True), turn, lambda x: x - x[:, -1:]),
        *(steps(nn.LSTM(F, 10, batch_first=True)), last, head(10)),
    ),
    "steps_last": lambda: chain(
        nn.Conv1d(F, 10, 3, padding=1), nn.ReLU(), nn.Conv1d(10, 3, 1), layout="batch,features,time"
    ),
    "linear": lambda: chain(head(F)),  # it has nothing to prune, so it is not among the zoo's names
    "choice": lambda: chain(
        nn.Linear(F, 10),
        lambda x: torch.where(x > 0.1, x, x * x),
        steps(nn.GRU(10, 6, batch_first=True)),
        last,
        head(6),
    ),
    "replicate": lambda: chain(
        turn,
        nn.Conv1d(F, 10, 3, padding=1, padding_mode="replicate"),
        nn.ReLU(),
        nn.Conv1d(10, 6, 3),
        turn,
        last,
        head(6),
    ),
    "attention_pool": lambda: chain(
        steps(nn.LSTM(F, 10, batch_first=True)), Lambda(attention_pool, nn.Linear(10, 1)), head(10)
    ),
    "class_token": lambda: chain(
        nn.Linear(F, 16),
        Lambda(lambda x, token: torch.cat([token.value.expand(x.shape[0], 1, 16), x], 1), Table(1, 1, 16)),
        nn.TransformerEncoderLayer(16, 2, 24, batch_first=True),
        lambda x: x[:, 0],
        head(16),
    ),
}

# Those with something that stays opaque, between layers that must not.
PARTLY_OPAQUE = {
    "unknown": lambda: chain(
        nn.Linear(F, 10),
        nn.ReLU(),
        nn.Linear(10, 9),
        lambda x: x.cumsum(1).sin(),
        nn.Linear(9, 8),
        nn.ReLU(),
        last,
        head(8),
    ),
}


def build(name):
    """The module in evaluation mode, with no norm left at its neutral start, and an example input."""
    torch.manual_seed(0)
    module = (TYPED | PARTLY_OPAQUE)[name]().eval()
    for part in module.modules():
        if isinstance(part, nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm | nn.PReLU):
            for key, table in part.state_dict().items():
                if table.is_floating_point():
                    table.uniform_(*((0.5, 1.5) if key in ("weight", "running_var") else (-0.5, 0.5)))
    shape = {None: (T, F), "batch,1,time,features": (1, T, F), "batch,features,time": (F, T)}[module.layout]
    return module, torch.randn(2, *shape, dtype=torch.float64 if name == "book" else torch.float32)
