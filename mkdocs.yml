# For `make docs`, which first gathers the pages: see tools/gather_manual.py.
site_name: covey
docs_dir: build/manual
site_dir: build/site

theme:
  font: false  # A page loads nothing from elsewhere.
  features: [content.code.copy, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - attr_list
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            # These are not promised.
            filters: ["!^_", "!^(evaluate|idle_options|models|replays|squashes|start)$", "^__call__$"]
            heading_level: 2
            line_length: 90
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Manual:
      - Start:
          - Overview: index.md
          - Install: install.md
          - First notebook: quickstart.md
          - Glossary: glossary.md
      - Guides:
          - Writing a scenario: scenarios.md
          - Writing a game: your-own-game.md
          - Several groups: several-groups.md
          - Maps and polygons: maps.md
          - Your own method: your-own-method.md
          - Experiments: experiments.md
          - Runs as one batch: together.md
          - Self-play: self-play.md
          - Deploying: deploying.md
          - A fleet of real robots: fleet.md
      - Coming from:
          - VMAS: from-vmas.md
          - BenchMARL, sb3-contrib and RLlib: from-other-trainers.md
      - Simulator:
          - Environments: environments.md
          - Built-in scenarios: gallery.md
          - Robots: robots.md
          - The safety filter: safety.md
          - Physics: physics.md
          - Pictures: pictures.md
          - Gradients: gradients.md
          - In other trainers: other-trainers.md
      - Games:
          - The field's benchmarks: games.md
          - MPE: games/mpe.md
          - Level-based foraging: games/lbf.md
          - RWARE: games/rware.md
          - SMAX: games/smax.md
          - Overcooked: games/overcooked.md
          - Connect four: games/connect_four.md
      - Trainers:
          - Training: training.md
          - Your own env: your-own-env.md
          - Action masks: masks.md
          - Connectors: connectors.md
          - Off-policy algorithms: off-policy.md
          - DreamerV3: dreamer.md
          - Learned communication: communication.md
          - Runs: runs.md
          - Scaling and logging: scaling.md
      - Inside:
          - Compiling: compiling.md
          - Benchmarks: benchmarks.md
          - Architecture: architecture.md
          - Contributing: CONTRIBUTING.md
  - Reference:
      - reference/functions.md
      - reference/envs.md
      - reference/simulator.md
      - reference/methods.md
      - reference/algorithms.md
      - reference/scenarios.md
      - reference/commands.md
