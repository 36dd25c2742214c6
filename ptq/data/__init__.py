"""Samples from generators, files and folders, checked against a model."""

from ptq.data.encoders import Texts
from ptq.data.images import ImageFolder
from ptq.data.labels import Labels, load_labels, own_labels
from ptq.data.loading import Data, data_files, load_samples
from ptq.data.recordings import SoundFolder
from ptq.data.samples import Sample, Samples
from ptq.data.scripts import names_code

__all__ = [
    "Data",
    "ImageFolder",
    "Labels",
    "Sample",
    "Samples",
    "SoundFolder",
    "Texts",
    "data_files",
    "load_labels",
    "load_samples",
    "names_code",
    "own_labels",
]
