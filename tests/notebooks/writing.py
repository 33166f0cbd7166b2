import json


def notebook(*sources, **layout):
    """The text of a notebook that opens with a Markdown cell, so that its first code cell is cell 2."""
    code = {"cell_type": "code", "metadata": {"id": "é"}, "execution_count": 7, "outputs": []}
    cells = [{"cell_type": "markdown", "source": ['# A "source": [title]'], "metadata": {}}]
    cells += [code | {"source": source.splitlines(keepends=True)} for source in sources]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}, "colab": {"provenance": []}}
    return json.dumps({"nbformat": 4, "nbformat_minor": 0, "metadata": metadata, "cells": cells}, **layout)
