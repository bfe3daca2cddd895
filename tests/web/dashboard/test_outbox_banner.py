import sqlalchemy as sa
from playwright.sync_api import expect

import aion_actors as aion
from aion_actors.sql import Database
from aion_actors.web import HttpServer


def test_every_page_tells_of_a_refused_message(visit, tmp_path):
    sql = sa.create_engine(f"sqlite:///{tmp_path}/app.db", poolclass=sa.NullPool)
    db = Database(sql)
    with sql.begin() as connection:
        db.signal(connection, "nobody", "go")
    with aion.Engine(":memory:", databases=[db]) as engine, HttpServer(engine, port=0) as http:
        page = visit("runs", at=http.url)
        expect(page.locator("#outage")).to_contain_text("has refused 1 outbox message.")
