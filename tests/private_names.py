"""A contract for the import linter, whose own contracts see only modules."""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, output


class PrivateNames(Contract):
    """Forbids `from other.package.module import _name`."""

    def check(self, graph, verbose):
        found = [
            f"{path}, line {node.lineno}: imports {name.name} from {node.module}"
            for root in self.session_options["root_packages"]
            for path in sorted(Path(root).rglob("*.py"))
            for node in ast.walk(ast.parse(path.read_text("utf-8")))
            if isinstance(node, ast.ImportFrom) and tuple(node.module.split(".")[:2]) != path.parts[:2]
            for name in node.names
            if name.name.startswith("_")
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(line)
