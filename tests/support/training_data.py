"""Training a method on tensors, without the engine."""

import torch

from ossdg_components.methods import OpenSetClassifier, TrainingData
from ossdg_components.methods.classifier import FeaturesAsInput


class TensorData(TrainingData):
    def __init__(self, source, labels, target=None, batch_size=1024):
        self.source, self.labels, self.target = source, labels, target
        self.batch_size, self.step_count = batch_size, 10
        self.pixel_range = torch.full((3, 1, 1), -1.0), torch.full((3, 1, 1), 3.0)

    def iterate_source(self, indices=None):
        indices = torch.arange(len(self.labels)) if indices is None else torch.tensor(indices)
        for batch in indices.split(self.batch_size):
            yield self.source[batch], self.labels[batch]

    def iterate_target(self):
        return iter(self.target.split(self.batch_size))

    def sample_indices(self, count_per_class):
        raise NotImplementedError

    def encode_view(self, view, indices):
        raise NotImplementedError


def build_feature_classifier(width, class_count, score="unknown_class"):
    return OpenSetClassifier(FeaturesAsInput(width), class_count, score=score)


def train_on_batch(method, *batch, step_count=60, lr=0.01):
    optimizer = torch.optim.Adam(method.parameters(), lr)
    for step in range(step_count):
        method.progress.fill_(step / step_count)
        optimizer.zero_grad()
        sum(method(*batch).values()).backward()
        optimizer.step()
        method.after_step()
    return method.eval()
