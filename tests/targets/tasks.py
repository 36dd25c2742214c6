"""Runs models in MediaPipe Tasks, in its own environment: `python tasks.py TASK FOLDER...`.

Each folder holds model.tflite and images.npy, and gets answers.npy.
"""

import sys
from pathlib import Path

import mediapipe
import numpy as np
from mediapipe.tasks.python import BaseOptions, vision


def scores(task, image):
    [head] = task.classify(image).classifications
    return [each.score for each in sorted(head.categories, key=lambda each: each.category_name)]


def embedding(task, image):
    return task.embed(image).embeddings[0].embedding


TASKS = {
    "ImageClassifier": (scores, {"score_threshold": -np.inf}),
    "ImageEmbedder": (embedding, {}),
}


def run(name, folder):
    answer, settings = TASKS[name]
    model = BaseOptions(str(folder / "model.tflite"))
    options = getattr(vision, f"{name}Options")(model, **settings)
    images = np.load(folder / "images.npy")
    with getattr(vision, name).create_from_options(options) as task:
        found = [answer(task, mediapipe.Image(mediapipe.ImageFormat.SRGB, x)) for x in images]
    np.save(folder / "answers.npy", found)


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        run(sys.argv[1], Path(argument))
