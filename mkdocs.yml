# The documentation site. `make docs` builds it with Zensical, which reads MkDocs's format.
site_name: Datasite
site_description: Federated learning and analytics across hospitals, with secure aggregation
site_dir: site

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - Run a study: researchers.md
      - Estimate uncertainty: uncertainty.md
      - Use differential privacy: privacy.md
      - Recover from failures: recovery.md
      - Own a site: owners.md
      - Operate a site: operators.md
      - Use a relay: relay.md
      - Use a GPU: gpus.md
      - Add a plan: add-a-plan.md
  - Explanations:
      - Architecture: architecture.md
      - Security: security.md
      - Performance: performance.md
  - Reference:
      - Built-in plans: plans.md
      - File formats: files.md
      - Secure aggregation protocol: protocol.md
      - Python API:
          - researcher: api/researcher.md
          - datasite: api/datasite.md
          - datasite.layers: api/layers.md

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - admonition
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., crypto, proto]
          options:
            docstring_style: google
            filters: ["!^_"]
            inherited_members: [plots, report]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
