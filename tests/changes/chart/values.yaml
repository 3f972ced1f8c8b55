colocation:
  enable: true
