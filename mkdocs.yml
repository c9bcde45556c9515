site_name: stepscope
site_description: Why is my PyTorch step slow, and what would I gain by fixing it?

theme:
  font: false  # Otherwise each page would fetch its fonts from Google.
  features: [navigation.sections, navigation.footer, search.highlight, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

nav:
  - index.md
  - concepts.md
  - tuning.md
  - report.md
  - recording.md
  - Recipes:
      - recipes/idle-gpu.md
      - recipes/out-of-memory.md
      - recipes/hang.md
      - recipes/slow-step.md
      - recipes/slow-rank.md
      - recipes/slow-compile.md
      - recipes/other-traces.md
      - recipes/ci-gate.md
  - More:
      - python.md
      - frameworks.md
      - migrating.md
      - figures.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/json.md
      - reference/rules.md
      - reference/remedies.md
      - reference/warnings.md
      - reference/tables.md
      - reference/peaks.md
      - reference/run-folder.md
      - reference/wrapped.md
      - reference/sources.md
      - reference/privacy.md
      - reference/drop-ins.md
      - Methods:
          - reference/steps.md
          - reference/savings.md
          - reference/trials.md
          - reference/comparing.md
          - reference/flops.md
          - reference/memory.md
          - reference/compile.md
          - reference/ranks.md
          - reference/hangs.md
  - For contributors:
      - architecture.md
