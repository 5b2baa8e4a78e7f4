"""Trains a convolutional net on Fashion-MNIST. Debian's package dataset-fashion-mnist has the data."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import pellucid as pel
from pellucid import nn, optim

BATCH = 100


class Net(nn.Module):
    def __init__(self) -> None:
        self.convolutions = [nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)]
        self.hidden = nn.Linear(32 * 7 * 7, 128)
        self.head = nn.Linear(128, 10)

    def forward(self, pixels: pel.Tensor) -> pel.Tensor:
        x = pixels / 64 - 1
        for convolution in self.convolutions:
            x = nn.relu(nn.max_pool2d(convolution(x), 2))
        return self.head(nn.relu(self.hidden(x.reshape(x.shape[0], -1))))


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and the labels, which follow the headers of two IDX files."""
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    images, labels = read(options.data, "train")
    test_images, test_labels = read(options.data, "t10k")

    pel.random.seed(0)
    model = Net()
    optimizer = optim.AdamW(model)
    steps = len(images) // BATCH
    schedule = optim.cosine_decay(3e-3, options.epochs * steps)

    @pel.jit
    def step(x: pel.Tensor, y: pel.Tensor) -> pel.Tensor:
        loss, grads = nn.value_and_grad(model, lambda: nn.cross_entropy(model(x), y))()
        optimizer.step(grads)
        return loss

    predict = pel.jit(lambda x: pel.argmax(model(x), axis=-1))
    for epoch in range(options.epochs):
        for i, rows in enumerate(np.random.default_rng(epoch).permutation(steps * BATCH).reshape(steps, BATCH)):
            optimizer.lr = schedule(epoch * steps + i)
            loss = step(pel.asarray(images[rows]), pel.asarray(labels[rows]))
            if i % 100 == 0:
                print(f"epoch {epoch + 1}, step {i}: loss {loss.item():.3f}", flush=True)
        guesses = [np.asarray(predict(pel.asarray(x))) for x in test_images.reshape(-1, BATCH, 1, 28, 28)]
        print(f"epoch {epoch + 1}: test accuracy {np.mean(np.concatenate(guesses) == test_labels):.2%}", flush=True)


if __name__ == "__main__":
    main()
