site_name: pretune
use_directory_urls: false

theme:
  name: material
  font: false  # the theme would fetch its fonts from the network
  features: [content.code.copy, navigation.indexes, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}

nav:
  - index.md
  - Starting:
      - walkthrough-classifier.md
      - walkthrough-research.md
      - concepts.md
      - choosing.md
      - data.md
  - Building a classifier:
      - labelling.md
      - classifier.md
      - using.md
  - Research:
      - search-file.md
      - searching.md
      - tables.md
      - results.md
      - methods.md
      - plugins.md
      - benchmarks.md
  - Running it:
      - machines.md
      - cluster.md
  - Reference:
      - reference/index.md
      - reference/settings.md
      - reference/parameters.md
      - reference/methods.md
      - reference/parts.md
      - reference/commands.md
      - reference/json.md
      - reference/python.md
      - reference/writing-parts.md
      - reference/data.md
      - reference/benchmarks.md
      - reference/searches.md
      - reference/tables.md
      - reference/outputs.md
      - reference/stored-formats.md
      - reference/mlflow.md
      - reference/machines.md
  - The project:
      - measurements.md
      - untested.md
      - development.md
