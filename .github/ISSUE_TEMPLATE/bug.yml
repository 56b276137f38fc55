name: Bug report
description: A wrong answer, a crash, or a speed far from the plan's
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: The command that you ran, all that it printed, and what you expected. `SLUICE_LOG=debug` makes it say more.
    validations:
      required: true
  - type: input
    id: model
    attributes:
      label: The model
      placeholder: OWNER/REPO:QUANT
  - type: textarea
    id: check
    attributes:
      label: The file from `sluice check`
      description: >-
        Run `sluice check` with the same `--device` and `--backend`, and drag `sluice-check.json` here. It names
        your version, system, CPU, RAM, card and driver, and says which kernels are right on them. It holds no prompt.
    validations:
      required: true
  - type: textarea
    id: speed
    attributes:
      label: For a problem with speed
      description: The output of `sluice plan MODEL`, and of `sluice bench model MODEL --markdown`.
