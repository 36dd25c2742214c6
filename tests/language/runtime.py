"""Runs bundles in the real LiteRT-LM, in a child process, since it can abort."""

from importlib.metadata import version

import pytest

from ptq.isolation import isolated

PROMPT = "the cat sat on the mat and then the dog ran over the roof and a bird flew under a tree"
TARGET = " and then the cat slept on a mat"


def scores(*paths, texts=(PROMPT, TARGET)):
    """For each bundle, the log-probability of each token of the second text after the first."""
    pytest.importorskip("litert_lm")
    return list(isolated(_scores, paths, *texts))


def prefilled(prompt):
    """The tokens before the last that scoring reads. LiteRT-LM 0.18 loses the last but one."""
    pytest.importorskip("litert_lm")
    return prompt[:-2] if version("litert-lm-api").startswith("0.18.") else prompt[:-1]


def _scores(paths, prompt, target):
    import litert_lm

    for path in paths:
        cpu = litert_lm.Backend.CPU(thread_count=1)
        with (
            litert_lm.Engine(str(path), cpu, cache_dir=":nocache") as engine,
            engine.create_session(apply_prompt_template=False) as session,
        ):
            session.run_prefill([prompt])
            yield list(session.run_text_scoring([target], True).token_scores[0])
