"""Writes the Keras models in this folder, with random weights, as tf2onnx converts them.

TensorFlow is too large for the test environment, so run this in one of its own:

    pip install tensorflow-cpu==2.22.1 tf-keras==2.22.0 tf2onnx==1.17.0
    python tests/graph/keras/make.py
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras

T, F = 12, 8


def recurrent(kit, x):
    x = kit.Bidirectional(kit.LSTM(4, return_sequences=True))(x)
    x = kit.GRU(5, return_sequences=True, reset_after=False)(x)
    x = kit.GRU(4, return_sequences=True)(x)
    return kit.Dense(3, activation="softmax")(kit.LSTM(4)(x))


def temporal(kit, x):
    x = kit.Conv1D(6, 3, padding="causal", activation="relu")(kit.BatchNormalization()(x))
    x = x + kit.Conv1D(6, 2, padding="causal", dilation_rate=2, activation="swish")(x)
    x = kit.SeparableConv1D(5, 3, padding="same", activation="elu")(kit.MaxPooling1D()(x))
    return kit.Dense(1)(kit.GlobalAveragePooling1D()(kit.LayerNormalization()(x)))


def planar(kit, x):
    x = kit.LeakyReLU()(kit.Conv2D(4, (1, 2), strides=(1, 2))(kit.Reshape((T, F, 1))(x)))
    x = kit.BatchNormalization()(kit.Conv2D(4, (4, 1), padding="same", activation="tanh")(x))
    x = kit.Concatenate()([kit.Conv2D(3, 1)(x), kit.MaxPooling2D((3, 1), 1, "same")(x)])
    x = kit.TimeDistributed(kit.Dense(4, activation="relu"))(kit.Reshape((T, 28))(x))
    return kit.Dense(3, activation="softmax")(kit.Flatten()(x))


def attention(kit, x):
    x = kit.Dense(8)(x)
    x = kit.LayerNormalization()(x + kit.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    return kit.Dense(3)(kit.Dense(6, activation="relu")(x))


for version, library in ((2, tf_keras), (3, keras)):
    for architecture in (recurrent, temporal, planar, attention):
        window, rng = library.Input((T, F)), np.random.default_rng(0)
        model = library.Model(window, architecture(library.layers, window))
        for weight in model.weights:
            low, high = (0.5, 1.5) if "variance" in weight.name or "gamma" in weight.name else (-0.5, 0.5)
            weight.assign(rng.uniform(low, high, weight.shape))
        signature = [tf.TensorSpec((None, T, F), name="window")]
        converted, _ = tf2onnx.convert.from_keras(model, input_signature=signature)
        (Path(__file__).parent / f"{architecture.__name__}{version}.onnx").write_bytes(converted.SerializeToString())
