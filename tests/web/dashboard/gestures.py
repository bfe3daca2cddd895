"""What a person does on a page."""

from playwright.sync_api import expect


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()


def confirm(page, verb, **fields):
    """Press the verb's button, fill in its dialog, and confirm. Returns the dialog."""
    press(page, verb)
    dialog = page.get_by_role("dialog")
    for name, text in fields.items():
        dialog.locator(f"[name={name}]").fill(text)
    dialog.locator("button.primary").click()
    return dialog


def expect_status(page, status):
    expect(page.locator(".run-head .badge")).to_have_text(status)
