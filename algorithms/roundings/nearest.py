"""Rounds each weight by itself, as the file is written."""

from ptq.plugin import Form, Rounding, SharedWeights


class Nearest(Rounding):
    def round(self, shared: SharedWeights, form: Form) -> tuple[Form, None]:
        return form, None
