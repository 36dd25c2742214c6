extends: int8-weight-only
rules:
  - algorithm: power_of_two
