site_name: aiodefer
site_description: Run callbacks later inside async services.
strict: true
use_directory_urls: false
hooks: [docs/mkdocs_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The theme's fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: indigo }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo }
extra_css: [site.css]

plugins:
  # Splitting at dots and brackets finds `schedule_many` in `jobs.schedule_many(...)`.
  - search: { separator: '[\s\-.,:=()\[\]"/]+' }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Start here: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Jobs:
          - scheduling.md
          - keys.md
          - limits.md
          - recurring.md
          - calendars.md
          - scopes.md
          - steering.md
      - Stored jobs:
          - durable.md
          - application.md
          - transactions.md
          - steps.md
          - history.md
      - In your program:
          - frameworks.md
          - threads.md
          - shutdown.md
          - testing.md
          - recipes.md
          - migrating.md
      - In production:
          - stores.md
          - deploys.md
          - observing.md
          - operating.md
          - dashboard.md
  - Reference:
      - glossary.md
      - api.md
      - The command: command.md
      - In detail:
          - Jobs: job-details.md
          - Triggers: trigger-details.md
          - Stored jobs: stored-details.md
          - Databases: database-details.md
          - Monitoring: monitoring-details.md
          - differences.md
          - schema.md
          - timers.md
      - upgrading.md
      - Changelog: repository/CHANGELOG.md
      - performance.md
      - design.md
