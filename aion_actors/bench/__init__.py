"""The workloads of ``aion bench``, which the repository's ``benchmarks`` folder runs too.

That also runs them on earlier commits, so they use only the public API of the first release.
"""
