"""The files that no user wrote. The job and the readers go by this one rule."""

# Inductor names what it generates by a hash, in whichever folder its cache has been moved to.
INSTALLED_OR_GENERATED = r"(?:site|dist)-packages|torchinductor_|(?:^|/)[a-z2-7]{2}/c[a-z2-7]{51}\.py$"
