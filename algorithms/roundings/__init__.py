"""Methods that round weights to integers."""

from ptq.plugin import Form, Rounding, SharedWeights

PLUGINS = {"nearest": ":Nearest", "gptq": ".gptq:Gptq"}


class Nearest(Rounding):
    """Leaves it to ptq to round each weight to its nearest value, as the file is written."""

    def round(self, shared: SharedWeights, form: Form) -> tuple[Form, None]:
        return form, None
