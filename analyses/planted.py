"""Error rates on compiled models."""

from analyses.error_rates import main

if __name__ == "__main__":
    main("planted")
