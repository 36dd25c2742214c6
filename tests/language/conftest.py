import pytest

from ptq.language import corpus
from tests.language.tiny import TEXT, Tiny

VARIANTS = {
    "plain": Tiny(),
    "other names": Tiny(
        prefills=(8, 32),
        mask="bool",
        names=("token_ids", "positions", "attn_mask"),
        is_sentencepiece=True,
        has_executor_metadata=False,
    ),
    "local": Tiny(prefills=(4,), ring=10),
    "embedder": Tiny(mask=None, has_embedder=True),
}


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    return {name: tiny.save(tmp_path_factory.mktemp("tiny")) for name, tiny in VARIANTS.items()}


@pytest.fixture(params=VARIANTS)
def any_bundle(request, bundles):
    return bundles[request.param]


@pytest.fixture
def bundle(bundles):
    return bundles["plain"]


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text("\n\n".join(TEXT))
    return path


@pytest.fixture(autouse=True)
def little_written_text(monkeypatch):
    monkeypatch.setattr(corpus, "WRITTEN_TOKENS", 60)
