"""`python -m benchmarks NAME [ARGS]` runs a benchmark. Without a name, it lists them."""

import sys

from benchmarks import BENCHMARKS, load


def main(arguments: list[str]) -> int | str:
    if arguments and arguments[0] in BENCHMARKS:
        sys.argv[0] = f"python -m benchmarks {arguments[0]}"  # for its usage line
        return load(arguments[0]).main(arguments[1:])
    print("usage: python -m benchmarks NAME [ARGS], where NAME --help explains the ARGS\n")
    print(*(f"  {name:<11}{summary}" for name, summary in BENCHMARKS.items()), sep="\n")
    if arguments and arguments[0] not in ("-h", "--help"):
        return f"\nThere is no benchmark '{arguments[0]}'. Choose one of those above."
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
