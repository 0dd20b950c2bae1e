# The configuration of Zensical, which builds the manual.
site_name: fieldwise
site_description: Fast inference and learning in discrete random fields
theme:
  font: false
  features: [content.code.copy, navigation.indexes, navigation.sections]
markdown_extensions: [admonition, pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - quick-start.md
  - Sharpen segmentations:
      - refining.md
      - when-a-crf-helps.md
      - default-model.md
      - dense-models.md
      - files.md
      - directories.md
      - scaling.md
      - devices.md
      - learning.md
      - layer.md
      - migrating.md
  - Solve graphical models:
      - solvers.md
      - energies.md
      - graph-cuts.md
      - stereo-and-denoising.md
      - models.md
      - marginals.md
      - theory.md
  - Gallery:
      - gallery/index.md
      - gallery/pretrained_network.md
      - gallery/instance_masks.md
      - gallery/monai_volume.md
      - gallery/multiband_raster.md
      - gallery/scribbles.md
      - gallery/video.md
      - gallery/bayesian_network.md
      - gallery/grid_segmentation.md
      - gallery/stereo_with_a_proof.md
  - Measurements:
      - measurements/index.md
      - measurements/accuracy.md
      - measurements/dense-speed.md
      - measurements/gpu.md
      - measurements/learning.md
      - measurements/directories.md
      - measurements/large-images.md
      - measurements/trws.md
      - measurements/graph-cuts.md
      - measurements/exact-solvers.md
      - measurements/marginals.md
  - API reference:
      - api/index.md
      - api/segmentation.md
      - api/files.md
      - api/learning.md
      - api/models.md
      - api/solvers.md
      - api/vision.md
      - api/theory.md
      - api/errors.md
  - glossary.md
  - architecture.md
