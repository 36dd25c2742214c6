"""Sensor logs and sound are cut into windows, at a rate that is never guessed."""

import json

import cbor2
import numpy as np
import pytest
from scipy.io import wavfile

from ptq.data import SoundFolder, load_samples
from ptq.errors import DataError
from ptq.graph.buffers import Stored
from tests.apps.models import metadata
from tests.data.models import stack, taking, tensor

STEPS = np.random.default_rng(0).standard_normal((35, 3)).astype(np.float32)
WINDOWS = STEPS[:30].reshape(3, 10, 3)
WAVEFORM = taking(x=tensor(1, 400))


def as_csv(path, steps):
    rows = (f"{16 * i},{x},{y},{z}" for i, (x, y, z) in enumerate(steps.tolist()))
    path.with_name(f"{path.name}.csv").write_text("\n".join(["timestamp,accX,accY,accZ", *rows]))


def edge_impulse(steps, interval=16):
    payload = {"interval_ms": interval, "sensors": [{"name": "a"}] * 3, "values": steps.tolist()}
    return {"protected": {"ver": "v1"}, "signature": "0", "payload": payload}


def as_json(path, steps, interval=16):
    path.with_name(f"{path.name}.json").write_text(json.dumps(edge_impulse(steps, interval)))


def as_cbor(path, steps):
    path.with_name(f"{path.name}.cbor").write_bytes(cbor2.dumps(edge_impulse(steps)))


def tone(rate, count):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(count) / rate)


@pytest.mark.parametrize("save", [as_csv, as_json, as_cbor])
@pytest.mark.parametrize(
    "want", [WINDOWS, WINDOWS[..., None], WINDOWS.swapaxes(1, 2), WINDOWS.reshape(3, 30)]
)
def test_recordings_are_cut_into_the_windows_that_the_input_takes(save, want, tmp_path):
    save(tmp_path / "idle.1", STEPS[:10])
    save(tmp_path / "wave.1", STEPS[10:])
    samples = load_samples(tmp_path, taking(x=tensor(1, *want.shape[1:])))
    np.testing.assert_array_equal(stack(samples), want)
    assert samples.origin.text.endswith("; 5 time steps left out after the last whole window")


def test_an_input_of_any_length_takes_a_whole_recording(tmp_path):
    as_csv(tmp_path / "a", STEPS)
    np.testing.assert_array_equal(
        stack(load_samples(tmp_path, taking(x=tensor(1, -1, 3))))[0], STEPS
    )


def test_a_window_has_the_label_of_all_its_steps(tmp_path):
    rows = (f"{x},{y},{z},{i // 15}" for i, (x, y, z) in enumerate(STEPS.tolist()))
    (path := tmp_path / "log.csv").write_text("\n".join(["a,b,c,label", *rows]))
    assert load_samples(path, taking(x=tensor(1, 10, 3))).origin.labels == (0, -1, 1)


def test_bad_recordings(tmp_path):
    as_json(tmp_path / "a", STEPS)
    for shape, cause in {(1, 40, 3): "35 time steps, .* takes 40", (1, 10, 4): "3 sensors"}.items():
        with pytest.raises(DataError, match=cause):
            load_samples(tmp_path, taking(x=tensor(*shape)))
    as_json(tmp_path / "b", STEPS, interval=10)
    with pytest.raises(DataError, match=r"100 Hz and .* 62\.5 Hz"):
        load_samples(tmp_path, taking(x=tensor(1, 10, 3)))


@pytest.mark.parametrize(
    "stored",
    [
        lambda v: v.astype(np.float32),
        lambda v: np.rint(v * 2**15).astype(np.int16),
        lambda v: np.rint(v * 2**31).astype(np.int32),
        lambda v: np.rint(v * 128 + 128).astype(np.uint8),
        lambda v: np.stack([2 * v, 0 * v], 1),
    ],
)
def test_sound_of_any_depth_runs_from_minus_one_to_one(stored, tmp_path):
    wavfile.write(tmp_path / "a.WAV", 8000, stored(tone(8000, 400)))
    np.testing.assert_allclose(
        stack(load_samples(tmp_path, WAVEFORM))[0], tone(8000, 400), atol=4e-3
    )


def test_an_int16_input_gets_the_stored_values(tmp_path):
    wavfile.write(path := tmp_path / "a.wav", 8000, pcm := np.int16(tone(8000, 400) * 2**15))
    assert (
        stack(load_samples(path, taking(x=tensor(1, 400, 1, form="int16")))).ravel() == pcm
    ).all()


def test_the_rate_comes_from_the_user_or_the_metadata(tmp_path):
    wavfile.write(tmp_path / "long.wav", 22050, tone(22050, 2205))
    wavfile.write(tmp_path / "short.wav", 8000, tone(8000, 100))
    with pytest.raises(DataError, match=r"22050 Hz.* never guessed.*--sample-rate"):
        load_samples(tmp_path, WAVEFORM)
    described = taking(x=tensor(1, 400))
    described.subgraphs[0].outputs.append(tensor(1, 2))
    described.metadata = [("TFLITE_METADATA", Stored(metadata(0, 1, sample_rate=8000)))]
    want = np.concatenate([tone(8000, 900), np.zeros(300)]).reshape(3, 400)
    for data, model in ((SoundFolder(tmp_path, 8000), WAVEFORM), (tmp_path, described)):
        np.testing.assert_allclose(stack(samples := load_samples(data, model)), want, atol=0.02)
        assert "1 recording resampled to 8000 Hz; 1 short recording padded" in samples.origin.text


def test_bad_sound(tmp_path):
    wavfile.write(path := tmp_path / "a.wav", 8000, tone(8000, 400))
    with pytest.raises(DataError, match=r"is a waveform.* spectrogram"):
        load_samples(path, taking(x=tensor(1, 40, 10, 1)))
    with pytest.raises(DataError, match="give hertz"):
        SoundFolder(path, 0)
    for content in (path.read_bytes()[:30], path.read_bytes()[:12], b"", b"ID3 and so on"):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"cannot read the sound .*a\.wav"):
            load_samples(path, WAVEFORM)
