"""What a role needs in order to do everything but migrate."""

from collections.abc import Collection

from aiodefer.durable._store.sql import Execute

from .schema import POSTGRES

_WRITE = ("SELECT", "INSERT", "UPDATE", "DELETE")
_TABLES = {
    "aiodefer_schema": ("SELECT",),
    "aiodefer_jobs": _WRITE,
    **dict.fromkeys(POSTGRES.tables, _WRITE),
} | {"aiodefer_store": ("SELECT",), "aiodefer_outbox": ("SELECT", "INSERT", "DELETE")}

_NEEDS = [
    *(("table", name, each) for name, privileges in _TABLES.items() for each in privileges),
    ("sequence", "aiodefer_job_ids", "USAGE, UPDATE"),  # Either will do.
    # Every role has these, unless they have been revoked.
    ("function", "pg_advisory_xact_lock(integer, integer)", "EXECUTE"),
    ("function", "pg_try_advisory_xact_lock(integer, integer)", "EXECUTE"),
    ("function", "pg_notify(text, text)", "EXECUTE"),
]

_JOBS_TABLE = """SELECT * FROM pg_catalog.pg_class
    WHERE relname = 'aiodefer_jobs' AND relnamespace = to_regnamespace($1)"""


def grants(schema: str, role: str) -> list[str]:
    """The GRANT statements for a role. The names of the role and the schema are quoted already."""
    return [
        f"GRANT USAGE ON SCHEMA {schema} TO {role}",
        *(f"GRANT {', '.join(needs)} ON {name} TO {role}" for name, needs in _TABLES.items()),
        f"GRANT USAGE, UPDATE ON SEQUENCE aiodefer_job_ids TO {role}",
        f"GRANT EXECUTE ON FUNCTION {', '.join(POSTGRES.functions)} TO {role}",
    ]


def missing_grants(execute: Execute) -> list[str]:
    questions = [f"has_{kind}_privilege('{name}', '{each}')" for kind, name, each in _NEEDS]
    needs = [*_NEEDS, *(("function", name, "EXECUTE") for name in POSTGRES.functions)]
    questions += [
        f"has_function_privilege('{name}'::regproc, 'EXECUTE')" for name in POSTGRES.functions
    ]
    [answers] = execute(f"SELECT {', '.join(questions)}")
    return [
        f"GRANT {privilege.partition(',')[0]} ON {kind.upper()} {name}"
        for (kind, name, privilege), is_held in zip(needs, answers, strict=True)
        if not is_held
    ]


def inherited_grants(execute: Execute, schema: str, present: Collection[str]) -> list[str]:
    """Give new parts the owner and the users of `aiodefer_jobs`, whoever runs the migration."""
    tables = [name for name in POSTGRES.tables if name not in present]
    functions = [name for name in POSTGRES.functions if name not in present]
    owners = execute(
        f"SELECT relowner::regrole::text FROM ({_JOBS_TABLE}) AS jobs"
        " WHERE has_schema_privilege(relowner, relnamespace, 'CREATE')",  # Or it can own nothing.
        schema,
    )
    users = execute(
        "SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,"
        f" array_agg(privilege_type) FROM ({_JOBS_TABLE}) AS jobs,"
        " aclexplode(coalesce(relacl, acldefault('r', relowner))) GROUP BY 1 ORDER BY 1",
        schema,
    )
    return [
        *(f"ALTER TABLE {table} OWNER TO {owner}" for (owner,) in owners for table in tables),
        *(f"ALTER FUNCTION {name} OWNER TO {owner}" for (owner,) in owners for name in functions),
        *(f"GRANT EXECUTE ON FUNCTION {name} TO {role}" for role, _ in users for name in functions),
        *(
            f"GRANT {privileges} ON {table} TO {role}"
            for role, held in users
            for table in tables
            if (role,) not in owners
            and (privileges := ", ".join(each for each in _TABLES[table] if each in held))
        ),
    ]
