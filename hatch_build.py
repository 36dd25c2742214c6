"""Lets an editable install find the folders that a wheel holds under other names.

Hatchling cannot do that by itself. Each gets a stub package, whose path is the folder.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class EditableStubs(BuildHookInterface):
    def initialize(self, version, build_data):
        if version != "editable":
            return
        self._stubs = TemporaryDirectory()
        for folder, package in self.build_config.target_config["sources"].items():
            stub = Path(self._stubs.name, package)
            stub.write_text(f"__path__ = [{str(Path(self.root, folder))!a}]\n")
            build_data["force_include_editable"][str(stub)] = f"{package}/__init__.py"
