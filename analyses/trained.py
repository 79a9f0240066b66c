"""Error rates on models that were trained towards a program."""

from analyses.error_rates import main

if __name__ == "__main__":
    main("trained")
