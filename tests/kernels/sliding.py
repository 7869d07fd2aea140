"""Windows of odd shapes, and naive float64 loops over them."""

import numpy as np

from psd._kernels import Axis, Window


def window(image, size, stride=1, padding=0):
    """Each argument is a number or a pair. The padding is on both sides."""
    pairs = (np.broadcast_to(x, 2).tolist() for x in (image, size, stride, padding))
    return Window(
        *(Axis(n, k, s, p, (n + 2 * p - k) // s + 1) for n, k, s, p in zip(*pairs, strict=True))
    )


def visits(window):
    """Each position, tap number and pixel at which the window lies on the image."""
    rows, columns = window
    for y, x, i, j in np.ndindex(rows.positions, columns.positions, rows.size, columns.size):
        row, column = y * rows.stride + i - rows.padding, x * columns.stride + j - columns.padding
        if 0 <= row < rows.length and 0 <= column < columns.length:
            yield (y, x), i * columns.size + j, (row, column)


def patches(images, window, fill=0.0):
    positions = [axis.positions for axis in window]
    out = np.full((len(images), *positions, window.taps, images.shape[3]), fill)
    for position, tap, pixel in visits(window):
        out[:, *position, tap] = images[:, *pixel]
    return out


def scattered(patches, window):
    out = np.zeros((len(patches), *(axis.length for axis in window), patches.shape[-1]))
    for position, tap, pixel in visits(window):
        out[:, *pixel] += patches[:, *position, tap]
    return out


def max_pool(images, window):
    values = patches(images, window, -np.inf)
    return values.max(axis=3), values.argmax(axis=3)


def max_unpool(gradient, window, winners):
    won = winners[..., None, :] == np.arange(window.taps)[:, None]
    return scattered(won * gradient[..., None, :], window)


def convolve(images, weight, bias, window):
    filters = weight.reshape(len(weight), window.taps, -1)
    return np.tensordot(patches(images, window), filters, ([3, 4], [1, 2])) + bias


def convolve_backward(images, weight, gradient, window):
    filters = weight.reshape(len(weight), window.taps, -1)
    gradient = gradient.astype(float)
    for_weight = np.tensordot(gradient, patches(images, window), ([0, 1, 2], [0, 1, 2]))
    for_images = scattered(np.tensordot(gradient, filters, 1), window)
    return for_images, for_weight.reshape(weight.shape), gradient.sum(axis=(0, 1, 2))
