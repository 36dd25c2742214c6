"""Samples from generators, files and folders, checked against a model."""

from ptq.data.images import ImageFolder
from ptq.data.loading import Data, data_files, load_labels, load_samples, names_code
from ptq.data.samples import Sample, Samples

__all__ = [
    "Data",
    "ImageFolder",
    "Sample",
    "Samples",
    "data_files",
    "load_labels",
    "load_samples",
    "names_code",
]
