-- Entry points get plans that do not depend on statistics, because these tables swing between empty and millions of
-- rows. Those that an application reaches run as the schema's owner, so it needs no rights on the inbox's tables.
do $$
declare
  entry record;
begin
  for entry in
    select p.oid::regprocedure as signature, p.proname in ('take', 'pass_keys', 'report') as for_applications
    from pg_proc p
    where p.pronamespace = 'postbox'::regnamespace and p.proname in (
      'take', 'pass_keys', 'report', 'accept', 'sweep', 'claimable', 'fold', 'prune', 'outboxes_due',
      'settle_outgoing', 'fetch_outgoing', 'retry_incoming', 'discard_incoming', 'retry_outgoing', 'discard_outgoing')
  loop
    execute format('alter function %s %s set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off
                    set plan_cache_mode = force_generic_plan set jit = off', entry.signature,
                   case when entry.for_applications then 'security definer set search_path = pg_catalog, pg_temp' end);
  end loop;
end $$;
revoke all on all functions in schema postbox from public;
