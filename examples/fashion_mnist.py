"""Trains a convolutional net on Fashion-MNIST. Debian's package dataset-fashion-mnist has the data.

Under mpirun each process takes its own part of every batch, and the gradients are averaged.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import pellucid as pel
from pellucid import distributed, nn, optim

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


def restore(path: Path, model: Net, optimizer: optim.Optimizer) -> int:
    """Loads a checkpoint, and returns how many steps it has taken."""
    saved = pel.load(path)
    for prefix, part in (("model.", model), ("optimizer.", optimizer)):
        part.load_state_dict({name.removeprefix(prefix): x for name, x in saved.items() if name.startswith(prefix)})
    return saved["steps"].item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=BATCH, help="images a step, in each process")
    parser.add_argument("--report-every", type=int, default=100, help="steps between reports of the loss")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to at each report, and to resume from")
    options = parser.parse_args()
    try:
        images, labels = read(options.data, "train")
        test_images, test_labels = read(options.data, "t10k")
    except OSError as error:
        parser.error(f"{error}. Install Debian's dataset-fashion-mnist, or name the data's folder with --data")
    rank, processes, device = distributed.rank(), distributed.world_size(), distributed.local_device()

    pel.random.seed(0)
    model = Net().to(device)
    optimizer = optim.AdamW(model)
    steps = len(images) // (options.batch * processes)
    schedule = optim.cosine_decay(3e-3, options.epochs * steps)
    done = restore(options.checkpoint, model, optimizer) if options.checkpoint and options.checkpoint.exists() else 0

    @pel.jit
    def step(x: pel.Tensor, y: pel.Tensor) -> pel.Tensor:
        loss, grads = nn.value_and_grad(model, lambda: nn.cross_entropy(model(x), y))()
        optimizer.step(distributed.average_gradients(model, grads))
        return distributed.all_reduce(loss, "mean")

    predict = pel.jit(lambda x: pel.argmax(model(x), axis=-1))
    for epoch in range(done // steps, options.epochs):
        order = np.random.default_rng(epoch).permutation(steps * processes * options.batch)
        for i, rows in list(enumerate(order.reshape(steps, processes, -1)[:, rank]))[done % steps :]:
            optimizer.lr = schedule(done)
            loss = step(pel.asarray(images[rows], device=device), pel.asarray(labels[rows], device=device))
            done += 1
            if i % options.report_every == 0 and rank == 0:
                if options.checkpoint:
                    pel.save(options.checkpoint, {"model": model, "optimizer": optimizer.state_dict(), "steps": done})
                print(f"epoch {epoch + 1}, step {i}: loss {loss.item():.5f}", flush=True)
        if rank == 0:
            batches = test_images.reshape(-1, BATCH, 1, 28, 28)
            guesses = np.concatenate([np.asarray(predict(pel.asarray(x, device=device))) for x in batches])
            print(f"epoch {epoch + 1}: test accuracy {np.mean(guesses == test_labels):.2%}", flush=True)


if __name__ == "__main__":
    main()
