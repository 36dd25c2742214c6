site_name: ptq
site_description: Post-training quantization for TFLite (LiteRT) models
site_dir: build/site
theme: readthedocs
strict: true
exclude_docs: "*.py"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Guides:
      - guides/phone.md
      - guides/microcontroller.md
      - guides/npu.md
      - guides/language-model.md
      - guides/poor-result.md
  - Reference:
      - reference/commands.md
      - reference/recipes.md
      - reference/data.md
      - reference/check.md
      - reference/tuning.md
      - reference/targets.md
      - reference/fallbacks.md
      - operators.md
      - reference/export.md
      - reference/bundles.md
      - reference/backends.md
      - measurements.md
      - glossary.md
  - Extending:
      - target-files.md
      - plugins.md
      - architecture.md
