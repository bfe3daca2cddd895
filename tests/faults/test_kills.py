from tests.faults.programs import command, output_of


def test_random_kills_under_load_lose_and_repeat_nothing():
    tally = output_of(command("kills", "--kills", 8, "--seed", 2))
    assert "passed: 8 kills" in tally
