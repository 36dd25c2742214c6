import numpy as np
import pytest
from PIL import ExifTags, Image

from ptq.data import ImageFolder, load_samples
from ptq.errors import DataError
from tests.data.models import loaded, taking, tensor, with_signatures

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
RGB = taking(x=tensor(1, 4, 6, 3))


@pytest.fixture
def folder(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "1.png")
    return tmp_path


def only(folder, *shape, mean=0, std=1):
    (inputs,) = loaded(ImageFolder(folder, mean, std), taking(x=tensor(*shape)))
    return inputs["x"]


def test_pixels_are_scaled_as_the_user_says(folder):
    mean, std = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
    found = only(folder, 1, 4, 6, 3, mean=mean.tolist(), std=std.tolist())
    assert found.tobytes() == ((PIXELS - mean) / std).tobytes()
    assert only(folder, 4, 6, 3, std=255).tobytes() == (PIXELS / np.float32(255)).tobytes()


def test_the_input_decides_the_layout(folder):
    grey = np.asarray(Image.fromarray(PIXELS).convert("L"))
    np.testing.assert_array_equal(only(folder, 1, 3, 4, 6)[0], PIXELS.transpose(2, 0, 1))
    np.testing.assert_array_equal(only(folder, -1, -1, -1, 3)[0], PIXELS)
    for shape in ((1, 4, 6, 1), (1, 1, 4, 6), (1, 4, 6), (4, 6, 1)):
        np.testing.assert_array_equal(only(folder, *shape), grey.reshape(shape))


def test_each_signature_gets_its_size(tmp_path):
    Image.new("RGB", (50, 20), (10, 20, 30)).save(tmp_path / "flat.bmp")
    model = with_signatures(a={"x": tensor(1, 8, 5, 3)}, b={"x": tensor(1, 64, 64, 3)}, c={})
    small, large = loaded(ImageFolder(tmp_path, 0, 10), model)
    np.testing.assert_array_equal(small["x"], np.broadcast_to([1, 2, 3], (1, 8, 5, 3)))
    assert large["x"].shape == (1, 64, 64, 3)


def test_exif_rotation_is_honoured(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(only(tmp_path, 4, 6, 3), PIXELS)


@pytest.mark.filterwarnings("error")
def test_images_are_found_in_natural_order_and_in_any_mode(tmp_path):
    names = {"a/2.PNG": "P", "a/10.jpg": "L", "b/1.png": "RGBA", ".c/1.png": "L", ".2.png": "L"}
    for shade, (name, mode) in enumerate(names.items()):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (6, 4), shade).convert(mode).save(tmp_path / name)
    (tmp_path / "labels.txt").write_text("cat")
    assert [inputs["x"].mean() for inputs in loaded(ImageFolder(tmp_path, 0, 1), RGB)] == [0, 1, 2]


def test_no_image_is_dropped_in_silence(tmp_path, caplog):
    pages = [Image.new("RGB", (6, 4), (shade,) * 3) for shade in range(4)]
    for name in ("photos/__MACOSX", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    photos = tmp_path / "photos"
    pages[0].save(photos / "a.jfif", "JPEG")
    pages[1].save(photos / "b.tif", save_all=True, append_images=pages[2:3])
    pages[3].save(tmp_path / "elsewhere/1.png")
    (photos / "linked").symlink_to(tmp_path / "elsewhere", target_is_directory=True)
    (photos / "loop").symlink_to(photos, target_is_directory=True)
    for name in ("c.heic", "Thumbs.db", "__MACOSX/a.jfif"):
        (photos / name).write_text("no image")
    samples = load_samples(ImageFolder(photos, 0, 1), RGB)
    assert [sample.inputs["x"].mean() for sample in samples] == [0, 1, 2, 3]
    assert samples.origin.text == f"3 image files in {photos}; 1 other file left out"
    assert "c.heic" in caplog.text


def test_scaling_is_never_guessed(folder):
    with pytest.raises(DataError, match=r"(?s)--mean.*images: FOLDER.*ptq\.ImageFolder.*-1\.\.1"):
        loaded(folder, RGB)


@pytest.mark.parametrize(
    ("mean", "std", "shape", "cause"),
    [
        (0, 0, (1, 4, 6, 3), "positive"),
        (np.nan, 1, (1, 4, 6, 3), "mean of the images is nan"),
        (None, 1, (1, 4, 6, 3), "no TFLITE_METADATA with a usable mean;"),
        (0, [1, 2], (1, 4, 6, 3), "one number, or three"),
        ([1, 2, 3], 1, (1, 4, 6, 1), "has 1 channel"),
        (0, 1, (1, 10), r"this one takes \[1, 10\]"),
    ],
)
def test_bad_settings(folder, mean, std, shape, cause):
    with pytest.raises(DataError, match=cause):
        only(folder, *shape, mean=mean, std=std)


def test_an_image_that_cannot_be_read_is_named(folder):
    Image.fromarray(np.full((4, 6), 999, np.uint16)).save(bad := folder / "2.png")
    for content in (bad.read_bytes(), (folder / "1.png").read_bytes()[:60], b"text"):
        bad.write_bytes(content)
        with pytest.raises(DataError, match=r"cannot read the image .*2\.png"):
            only(folder, 1, 4, 6, 3)


def test_a_folder_without_images_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(DataError, match="not a folder with images"):
            only(path, 1, 4, 6, 3)


def test_cropping_letterboxing_and_blue_first(folder):
    def loaded_as(side, **settings):
        images = ImageFolder(folder, [1, 2, 3], 1, **settings)
        (inputs,) = loaded(images, taking(x=tensor(side, side, 3)))
        return inputs["x"] + [1, 2, 3]

    np.testing.assert_array_equal(loaded_as(4, resize="crop"), PIXELS[:, 1:5])
    np.testing.assert_array_equal(loaded_as(4, resize="crop", bgr=True), PIXELS[:, 1:5, ::-1])
    boxed = np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)], constant_values=114)
    np.testing.assert_array_equal(loaded_as(6, resize="letterbox", fill=114), boxed)
    Image.new("RGB", (900, 1), "white").save(folder / "1.png")
    assert loaded_as(5, resize="letterbox").mean((1, 2)).tolist() == [0, 0, 255, 0, 0]
    for wrong in ({"resize": "pad"}, {"fill": 114}, {"resize": "letterbox", "fill": 256}):
        with pytest.raises(DataError, match=r"letterbox|0 to 255"):
            loaded_as(4, **wrong)
