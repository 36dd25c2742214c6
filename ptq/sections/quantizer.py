"""What `Quantizer` does with a bundle."""

from __future__ import annotations

from ptq.bundle import MAIN, BundleFile, read_bundle
from ptq.calibration import Calibrator
from ptq.language.corpus import Corpus
from ptq.passes import FoldConstants
from ptq.pipeline import Pipeline
from ptq.planning.cache import Cache
from ptq.planning.job import Job
from ptq.result import Result


class BundleQuantizer:
    def __init__(self, path):
        self.bundle = read_bundle(path)
        self.models = {s: self.bundle.model(s) for s in self.bundle.models}
        for model in self.models.values():
            FoldConstants().run(model)
        self.main = next(m for s, m in self.models.items() if s.name == MAIN)

    def quantize(self, recipe, data, workers):
        done = {}
        for section, model in self.models.items():
            calibrator = Calibrator(workers=workers)
            pipeline = lambda: Pipeline(Cache(model, calibrator), Job.checked(recipe, model))
            if model is self.main:
                if data is not None:
                    calibrator.samples = Corpus.read(self.bundle, model, data).samples()
                done[section], report = pipeline().quantize()
                result = Result(model, done[section], report, [self.bundle.path])
            else:
                done[section], _ = pipeline().quantize()
        result._file = BundleFile(self.bundle, done)
        return result
