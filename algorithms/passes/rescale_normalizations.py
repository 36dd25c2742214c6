from ptq.plugin import Model, Pass, PassContext


class RescaleNormalizations(Pass):
    def matches(self, model: Model, context: PassContext) -> bool:
        return False

    def run(self, model: Model, context: PassContext) -> None:
        return None
